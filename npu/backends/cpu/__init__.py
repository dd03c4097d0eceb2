"""The tuned CPU back end and its C++ kernels."""
