"""How each command's runs are told: their headline, their evidence, and what to try next."""
