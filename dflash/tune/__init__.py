"""`dflash tune`: times drafters and settings on the user's prompts, and chooses among them."""
