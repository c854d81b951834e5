"""What `accy qualify` runs on a GPU beyond the suites' own batches."""
