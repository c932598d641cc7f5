"""`coteach3d doctor`: checks that this installation can serve and train."""
