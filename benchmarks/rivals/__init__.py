"""Long forecasts by the regulariser and by its rivals, side by side."""
