"""vLLM's CPU platform and worker, with torch behind the operators of its missing extension."""
