"""What stages store and read: encoders, features, models and tables."""
