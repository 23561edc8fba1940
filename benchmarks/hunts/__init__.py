"""How many planted bugs a hunt finds, how much it covers, and whether it leaves a healthy server alone."""
