"""The compiler's IR at each stage, linked to the recorded ops."""
