# The key is read from TNG_API_KEY, and is never a setting.
api_url: https://www.tng-project.org/api/
retries: 6  # after a 429, a 5xx, a timeout or a corrupt file
field_retries: 3  # after timeouts on a single field, before it is extracted from the chunks
field_patience_seconds: 240  # a timeout later than this after a field's first request is final
first_wait_seconds: 2  # doubles with every retry
max_wait_seconds: 300  # also bounds the server's Retry-After
connect_timeout_seconds: 30
read_timeout_seconds: 300  # without data; the server takes minutes to assemble a large field
