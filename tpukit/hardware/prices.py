"""What chips cost on Google Cloud. Estimates: prices differ by region, and move."""

ON_DEMAND_USD_PER_CHIP_HOUR = {
    # List prices in US regions, collected in 2026. The T4 and V100 leave out their host.
    "v2": 1.125,
    "v3": 2.00,
    "v4": 3.22,
    "v5e": 1.20,
    "v5p": 4.20,
    "v6e": 2.70,
    "T4": 0.35,
    "V100": 2.48,
    "H100": 11.07,
}
