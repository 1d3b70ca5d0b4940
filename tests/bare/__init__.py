"""Tests that need only torch and pytest. Each runs on the CPU, and on a GPU where there is one."""
