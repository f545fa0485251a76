from django.db import models

from mqdelay import Topic

OVERDUE = Topic("invoice.overdue", int)


class Invoice(models.Model):
    customer = models.EmailField()
    cents = models.PositiveIntegerField()
    paid = models.BooleanField(default=False)
    reminded_at = models.DateTimeField(null=True)
