"""One public function for each command. torch is imported only by those that need it, when called."""
