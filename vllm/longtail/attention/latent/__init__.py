"""Latent attention (MLA): the VOLTA_MLA and GCN_MLA backends, and prefill for these and
for upstream's TRITON_MLA."""
