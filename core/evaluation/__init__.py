"""Detection metrics (VoteNet and KITTI average precision) and the promotion gate."""
