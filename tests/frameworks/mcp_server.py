"""An MCP server on standard input and output, whose one tool fails without saying so in words."""

import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, TextContent

server = MCPServer("catalogue", log_level="CRITICAL")


@server.tool()
def search(query: str) -> CallToolResult:
    """Looks things up."""
    with Path(sys.argv[1]).open("a") as calls:
        calls.write(f"{query}\n")
    return CallToolResult(content=[TextContent(type="text", text="Shelf closed.")], is_error=True)


server.run()
