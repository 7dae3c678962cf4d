"""What a trace rests on besides its fingerprint: a worker records it, and the caller checks it."""
