"""Thin views of plain records: cards, pictures and the live dashboard."""
