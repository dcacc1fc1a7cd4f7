"""Our C++ under ASan, UBSan and TSan: `python -m tests.sanitize`."""
