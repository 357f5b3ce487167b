"""The link to the browser: synced traits, requests, and the JavaScript bundle."""
