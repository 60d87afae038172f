"""Cross-validated search: distances -> screening -> one search for each fold -> every candidate's vote -> scores."""
