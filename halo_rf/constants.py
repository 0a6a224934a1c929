"""Physical constants that every layer uses."""

LIGHT_KMS = 299_792.458
