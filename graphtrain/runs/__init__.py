"""What a run leaves on disk: its folder, its provenance and the model file."""
