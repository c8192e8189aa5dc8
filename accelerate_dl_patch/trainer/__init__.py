"""`transformers.Trainer`: the train loader's position goes into each checkpoint, and a resume starts from it."""
