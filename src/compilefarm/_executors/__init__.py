"""The processes that trace and compile, and the parent's hold on them."""
