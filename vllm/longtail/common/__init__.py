"""What several of our packages need. It imports none of them."""
