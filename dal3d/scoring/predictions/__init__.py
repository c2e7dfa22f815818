"""Score frames from a detector's prediction files, without the model or the scans."""
