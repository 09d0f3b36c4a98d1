"""Gets every row answered, by people or by the model, at a promised error rate. `work.py` has the loop."""
