"""From labelled examples to a calibrated predictor."""
