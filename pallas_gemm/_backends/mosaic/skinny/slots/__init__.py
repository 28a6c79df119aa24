"""The two products of an MoE block for few tokens, in which each CTA reads the id of its expert."""
