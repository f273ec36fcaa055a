"""Made-up traffic for four models, one of which breaks now and then."""
