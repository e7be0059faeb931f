"""Region assignment by combinatorial auction (Kim & Xing)."""
