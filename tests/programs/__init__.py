"""Sample programs and models on which compiled code must behave as eager does."""
