"""What every tool needs: the cache, downloads, other programs and a host compiler."""
