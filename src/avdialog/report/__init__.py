"""What is made from the records of runs and evaluations: tables, the HTML report, and exports with their cards."""
