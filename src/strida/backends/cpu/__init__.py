"""The CPU back end: LLVM code for its vector units, run on a pool of threads."""
