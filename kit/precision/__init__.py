"""Lowering a file to fp16 or int8, and measuring what that costs."""
