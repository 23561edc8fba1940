"""The journal, which is the truth, the fold over it, and the incidents beside it."""
