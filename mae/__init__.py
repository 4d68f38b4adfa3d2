"""Pretrain vision transformers as masked autoencoders."""
