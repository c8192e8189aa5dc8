"""Properties of whole scripts, which no single folder of the package answers for."""
