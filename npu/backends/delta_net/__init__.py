"""The gated delta net, a linear attention whose memory is one matrix for each value head."""
