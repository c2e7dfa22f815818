"""Studies: the loop on labelled data, with ground truth as the oracle."""
