import os

SECRET_KEY = "only an example"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["billing"]
ROOT_URLCONF = "billing.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

if name := os.environ.get("PGDATABASE"):
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}
else:
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": "billing.db",
            "OPTIONS": {"transaction_mode": "IMMEDIATE"},  # Wait for other writers rather than fail.
        }
    }

REMIND_AFTER = os.environ.get("REMIND_AFTER", "14 days")
