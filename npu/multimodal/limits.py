"""How large an image may be. The encoder enforces these, and the memory plan counts on them."""

# Enough for a 50-megapixel phone, or an A4 scan at 600 dpi. Decoding that takes seconds, cannot be
# interrupted, and keeps the encoder's other images waiting.
MAX_PIXELS = 51_000_000
MAX_SIDE = 65_535
# The memory for decoding and scaling one image: enough for MAX_PIXELS in any camera or scanner
# format.
DECODE_BYTES = 640 * 2**20
