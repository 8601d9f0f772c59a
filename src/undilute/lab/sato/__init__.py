"""Sato's study: how many users do A/B tests and interleaving need to tell which recommender causes more?"""
