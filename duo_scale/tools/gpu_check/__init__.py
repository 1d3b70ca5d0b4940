"""`make gpu-check`: the acceptance test of a machine. It needs no network, Ray, `datasets` or S3."""
