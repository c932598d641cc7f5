"""3DETR (Misra et al., 2021): a transformer whose queries are matched to the boxes."""
