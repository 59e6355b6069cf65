"""Tables of 4-byte cells on storage, and their encoding in bounded memory. Every model trains on one."""
