"""VoteNet (Qi et al. 2019), with shared sampling and a split head."""
