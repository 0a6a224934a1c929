"""The learnt group finder: small neural networks, trained on mock surveys with known halos."""
