"""The Detector protocol and its implementations: VoteNet, 3DETR and CAGroup3D."""
