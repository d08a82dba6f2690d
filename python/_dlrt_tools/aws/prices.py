"""What an hour of an instance costs, in dollars. Disks, storage and traffic are extra."""

import datetime
import json
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account, every, explained


def spot_prices(ec2: Any, types: list[str]) -> dict[tuple[str, str], float]:
    """The current ones, by type and zone."""
    now = datetime.datetime.now(datetime.timezone.utc)
    request = {"InstanceTypes": types, "ProductDescriptions": ["Linux/UNIX"], "StartTime": now}
    history = every(ec2, "describe_spot_price_history", "SpotPriceHistory", **request)
    return {
        (each["InstanceType"], each["AvailabilityZone"]): float(each["SpotPrice"])
        for each in sorted(history, key=lambda each: each["Timestamp"])
    }


def on_demand_price(account: Account, region: str, instance_type: str) -> float | None:
    """None if the price list cannot be read, as without pricing:GetProducts."""
    wanted = {
        "instanceType": instance_type,
        "regionCode": region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    matches = [{"Type": "TERM_MATCH", "Field": key, "Value": text} for key, text in wanted.items()]
    try:
        with explained():
            pricing = account.client("pricing", "us-east-1")  # It has every region's prices.
            products = pricing.get_products(ServiceCode="AmazonEC2", Filters=matches)["PriceList"]
    except Refusal:
        return None
    prices = (
        float(dimension["pricePerUnit"].get("USD", 0))
        for product in map(json.loads, products)
        for term in product["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    )
    return next(filter(None, prices), None)
