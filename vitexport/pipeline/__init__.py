"""The steps in order. Each public function has the module of its name."""
