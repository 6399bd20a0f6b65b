"""The thread team and the stage walker. They run jobs through pointers, and know no operation."""
