"""The one service that hospital systems call. It keeps no state but the store and Prefect."""
